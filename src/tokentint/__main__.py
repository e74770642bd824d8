from tokentint.cli import main

main()
