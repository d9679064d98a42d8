// rltrain.runtime._native: the door from Python to the kernels.
#include <Python.h>
#include <stddef.h>

#include "cpu.h"
#include "shortcuts.h"
#include "threads.h"
#include "unchanged.h"

static InstructionSet sets[3];
static int set_count;

// run(set, code, fail, threads, passes) runs packed instructions, `passes` times over. If one fails, fail(its position,
// the bad index) must raise.
static PyObject *run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    long set = count == 5 && PyBytes_Check(args[1]) ? PyLong_AsLong(args[0]) : -1;
    if (set < 0 || set >= set_count || PyBytes_GET_SIZE(args[1]) % sizeof(Instruction))
        return PyErr_Format(PyExc_TypeError,
                            "expected an instruction set, packed instructions, a function and two counts");
    long threads = PyLong_AsLong(args[3]);
    if (threads == -1 && PyErr_Occurred()) return NULL;
    long passes = PyLong_AsLong(args[4]);
    if (passes == -1 && PyErr_Occurred()) return NULL;
    const Instruction *first = (const Instruction *)PyBytes_AS_STRING(args[1]);
    const Instruction *end = first + PyBytes_GET_SIZE(args[1]) / sizeof(Instruction);
    int64_t bad_index = 0;

    // Denormals are slow, and Adam's averages decay into them. No Python code ever runs in this mode.
    PyThreadState *thread = PyEval_SaveThread();
    uint64_t mode = float_mode();
    set_float_mode(mode | FLUSH_DENORMALS);
    const Instruction *failed = NULL;
    while (passes-- > 0 && !failed) failed = run_all(sets[set].run, first, end, threads, &bad_index);
    set_float_mode(mode);
    PyEval_RestoreThread(thread);

    if (failed) return PyObject_CallFunction(args[2], "nL", (Py_ssize_t)(failed - first), (long long)bad_index);
    Py_RETURN_NONE;
}

// call_untraced(function, *arguments) hides a call from sys.settrace. Switching that off and on costs far more.
static PyObject *call_untraced(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count < 1) return PyErr_Format(PyExc_TypeError, "expected a function");
    PyThreadState *thread = PyThreadState_Get();
    PyThreadState_EnterTracing(thread);
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, count - 1, NULL);
    PyThreadState_LeaveTracing(thread);
    return result;
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    const char *formats[] = {"[s]", "[ss]", "[sss]"};
    return Py_BuildValue(formats[set_count - 1], sets[0].name, sets[1].name, sets[2].name);
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, "Run packed instructions."},
    {"unchanged", (PyCFunction)(void (*)(void))unchanged, METH_FASTCALL,
     "Whether facts about Python objects still hold."},
    {"same_words", same_words, METH_O, "Whether words of memory are as they were."},
    {"call_untraced", (PyCFunction)(void (*)(void))call_untraced, METH_FASTCALL, "Call a function without tracing it."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "The instruction sets of this processor, the fastest first."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

#define AS_WORD(name) #name " "
#define FUNCTION_AS_WORD(name, formula) #name " "
#define ADD_NAMES(list, as_word) PyModule_AddStringConstant(module, #list, list(as_word))

PyMODINIT_FUNC PyInit__native(void) {
    set_count = find_instruction_sets(sets);
    if (pthread_atfork(NULL, NULL, forget_helpers)) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddFunctions(module, shortcuts)) Py_CLEAR(module);
    if (!module) return NULL;
    if (ADD_NAMES(KERNELS, AS_WORD) || ADD_NAMES(REDUCTIONS, AS_WORD) || ADD_NAMES(TYPES, AS_WORD) ||
        ADD_NAMES(LAYOUTS, AS_WORD) || ADD_NAMES(FUNCTIONS, FUNCTION_AS_WORD) || PyModule_AddIntMacro(module, RANK) ||
        PyModule_AddIntMacro(module, OPERANDS) || ADD_NAMES(WIDE_REDUCTIONS, AS_WORD) || ADD_NAMES(DRAWS, AS_WORD) ||
        ADD_NAMES(INTEGER_FUNCTIONS, FUNCTION_AS_WORD) || ADD_NAMES(DOUBLE_FUNCTIONS, FUNCTION_AS_WORD) ||
        ADD_NAMES(RECURRENCES, AS_WORD) || PyModule_AddIntConstant(module, "GENERATOR_BYTES", sizeof(Generator)) ||
        PyModule_AddIntConstant(module, "SEED_AT", offsetof(Generator, seed)) ||
        PyModule_AddIntConstant(module, "SPARE_NORMAL_AT", offsetof(Generator, spare_normal)))
        Py_CLEAR(module);
    return module;
}
