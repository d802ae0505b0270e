"""From TOSA over real numbers to TOSA over integers."""
