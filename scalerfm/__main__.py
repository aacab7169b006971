from scalerfm._cli import main

raise SystemExit(main())
