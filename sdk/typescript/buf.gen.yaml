version: v2
clean: true
inputs:
  - directory: ../../proto
    paths: [../../proto/ax/v1]
plugins:
  - local: protoc-gen-es
    out: src/gen
    opt: [target=ts, import_extension=js]
