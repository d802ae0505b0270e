"""python -m armpipe"""

from .cli import main

main()
