"""What every part of sbx needs: errors, events, stored files and processes."""
