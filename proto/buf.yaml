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
  ignore_only:
    # SystemJournalService is JournalService over other names, so the two share their messages.
    RPC_REQUEST_RESPONSE_UNIQUE: [tidegate/journal/v1/journal.proto, tidegate/internal/journal/v1/system.proto]
breaking:
  use: [FILE]
