"""`learners train`."""
