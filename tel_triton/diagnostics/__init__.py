"""Where rows go in the trees, and how sparse that is."""
