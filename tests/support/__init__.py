"""Every helper that test files share. Test files import from here, and never from each other."""
