from toprank.cli import main

main(prog_name="toprank")
