from stackreel.cli import main

main()
