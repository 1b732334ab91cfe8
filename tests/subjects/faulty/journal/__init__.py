"""Faulty journal stores."""
