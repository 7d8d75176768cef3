"""What Pilot needs of the operating system: Linux calls, process supervision, wake-ups and the state folder."""
