"""Schedules: each turns a kernel into loops of TIR for one kind of device."""
