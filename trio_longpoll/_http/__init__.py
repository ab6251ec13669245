"""HTTP/1.1 connections, both ends, on httptools."""
