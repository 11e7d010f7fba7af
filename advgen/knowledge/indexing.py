"""Rewrite the shipped index: python -m advgen.knowledge.indexing"""

from advgen.knowledge.catalogue import BUILT_IN
from advgen.knowledge.outline import OUTLINE

SHIPPED = [BUILT_IN, OUTLINE]

if __name__ == "__main__":
    for derived in SHIPPED:
        derived.ship()
