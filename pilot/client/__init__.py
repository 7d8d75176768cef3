"""What runs in the user's process: Session, managers, handles and callbacks."""
