"""The operations of ``backend.Backend`` that no library offers as they are needed."""
