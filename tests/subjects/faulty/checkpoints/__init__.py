"""Faulty checkpoint stores."""
