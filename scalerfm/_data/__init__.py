"""From a user's table to blocks of numeric rows."""
