"""The card itself: compiling, loading, launching and recording graphs."""
