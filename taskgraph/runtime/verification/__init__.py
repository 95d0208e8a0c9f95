"""The parts of `tg.verify`: running one implementation alone, and judging what it wrote."""
