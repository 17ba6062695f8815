#pragma once
#include <unistd.h>

#include <cstdlib>
#include <cstring>
inline double knob(char name, double otherwise) {
  static char** slot = [] {
    setenv("KNOB", "-", 0);
    char** e = environ;
    while (strncmp(*e, "KNOB=", 5)) ++e;
    return e;
  }();
  const char* p = strchr(*slot + 5, name);
  if (!p) return otherwise;
  int v = 0;
  while (*++p >= '0' && *p <= '9') v = v * 10 + *p - '0';
  return v;
}
