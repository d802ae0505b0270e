"""From a quantised partition to the TOSA that its target takes."""
