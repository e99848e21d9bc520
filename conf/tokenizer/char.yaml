algorithm: char
