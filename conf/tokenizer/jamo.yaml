algorithm: jamo
