"""What each subject does when a sandbox is created, forked, shown or removed."""
