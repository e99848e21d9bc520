"""python train.py model=gru attention=concat"""

import sys

from seqlab.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
