/* A program that embeds Python. Built without PIE, it gets its own copies of the objects that it names. */
#include <Python.h>

int main(void) {
    Py_Initialize();
    printf("%lu\n", (unsigned long)&PyFunction_Type);
    fflush(stdout);
    return PyRun_SimpleString("import sys; sys.stdin.read()");
}
