# tests/test_api_contract.py runs `buf lint`, and `buf breaking` against proto/api.binpb.
version: v2
modules:
  - path: proto
    # What the programs keep on disk and say to their own children is no part of the API.
    excludes: [proto/hone/internal]
lint:
  use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC]
  # Where buf's style and Google's API Improvement Proposals differ, the API follows the latter.
  except:
    # A method returns the resource itself, so GetJob and CancelJob both return Job.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_RESPONSE_STANDARD_NAME
    # An enum is nested in its message, which scopes its values: Job.RUNNING.
    - ENUM_VALUE_PREFIX
breaking:
  # The strictest set: it also protects generated code and the JSON names.
  use: [FILE]
