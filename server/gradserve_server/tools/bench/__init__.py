"""The parts of `gradserve bench`: its request, its measurement and its report."""
