"""The only part of the server that knows protobuf and gRPC."""
