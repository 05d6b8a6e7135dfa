"""The settings, by subject. Field names are the user's keys; each part of the program receives one section."""
