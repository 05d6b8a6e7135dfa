"""What each command does. A workflow only chains the packages below it."""
