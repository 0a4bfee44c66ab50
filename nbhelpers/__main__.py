from nbhelpers.cli.main import main

raise SystemExit(main())
