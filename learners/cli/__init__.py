"""The `learners` command."""
