"""Reports for people: `explain`, tables and plots."""
