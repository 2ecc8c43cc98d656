"""Facts and logs become findings, and findings a report."""
