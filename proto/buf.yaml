version: v2
modules:
  - path: .
    excludes: [imports, src]
  # Declarations that let the API compile on its own. Stubs take them from their language's googleapis package.
  - path: imports
    lint:
      use: [MINIMAL]
lint:
  use: [STANDARD]
breaking:
  use: [FILE]
