"""The objects that users hold: Session, managers and handles."""
