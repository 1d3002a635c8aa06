"""Count per region of an atlas or a mask."""
