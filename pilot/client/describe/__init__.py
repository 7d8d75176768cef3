"""What users ask for: descriptions, their fields and resource configs."""
