"""Fill the cache ahead of time, as for a container image: python -m advgen.knowledge.indexing"""

import sys

from advgen.knowledge.catalogue.lookup import BUILT_IN
from advgen.knowledge.query.outline import OUTLINE


def main() -> None:
    for cached in BUILT_IN, OUTLINE:
        cached.get()
        if not cached.is_stored():
            sys.exit(f"Cannot write {cached.path}. Set ADVGEN_CACHE_DIR to a writable folder.")
        print(cached.path)


if __name__ == "__main__":
    main()
