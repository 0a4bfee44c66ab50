from nbhelpers.course.cli import main

raise SystemExit(main())
