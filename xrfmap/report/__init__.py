"""What people take from a result: figures, the HTML report and exports."""
