"""Tell a pickle that rebuilds objects from one that runs code.

Healthy checkpoints name any class at all, so a list of allowed names would raise false alarms.
The line is drawn at what is called: constructors and rebuild helpers pass, other functions do
not. Of the standard library only plain data types pass. This catches tampering; it cannot vouch
for what a third party's constructor does.
"""

import re
import sys

from trainkeep.formats.stand_ins import Global

# Merely naming one of these is unsafe: a harmless callable could be made to call it.
_NEVER_NAMED = re.compile(
    r"(os|posix|nt|subprocess|_posixsubprocess|commands|popen2|sys|socket|_socket|shutil|runpy|pty"
    r"|importlib|imp|pkgutil|pydoc|_?ctypes|marshal|_?pickle|cPickle|code|codeop|pdb|bdb|timeit"
    r"|profile|cProfile|trace|webbrowser|pip|requests|httpx|aiohttp|urllib\.request)\..*"
    r"|builtins\.(eval|exec|execfile|compile|open|file|__import__|apply|breakpoint|globals)"
    r"|builtins\.(map|filter|reduce)|itertools\.(i|star)map|_?functools\.reduce"
    r"|_?io\.(open|FileIO)|types\.(CodeType|FunctionType)"
    r"|torch\.(load|save|serialization\.(load|save)|jit\.load|hub\..*|utils\.cpp_extension\..*)"
    r"|numpy\.(load|save|savetxt|memmap|testing\..*|f2py\..*|distutils\..*|.*DataSource)"
)
_DETOUR = re.compile(r"(^|\.)(os|subprocess|builtins|sys|__\w+__)\.")  # Through a module's imports.
# Records and enums of the standard library, which are harmless whatever else their modules hold.
_PLAIN_RECORDS = re.compile(
    r"os\.(stat_result|terminal_size)|posix\.(uname|times)_result|statistics\.NormalDist"
    r"|(signal\.(Signals|Handlers|Sigmasks)|http\.HTTP(Status|Method)|re\.RegexFlag"
    r"|socket\.(AddressFamily|AddressInfo|MsgFlag|SocketKind)|calendar\.(Day|Month)"
    r"|ssl\.(AlertDescription|Options|Purpose|SSLErrorNumber|TLSVersion|VerifyFlags|VerifyMode)"
    r"|inspect\.BufferFlags|plistlib\.PlistFormat|pstats\.SortKey|py_compile\.PycInvalidationMode"
    r")(\.[A-Z]\w*)?"
)
_STANDARD_DATA = re.compile(
    r"builtins\.(set|frozenset|list|tuple|dict|int|long|float|complex|bool|str|unicode|bytes"
    r"|bytearray|object|slice|x?range|iter|reversed|enumerate|\w*(Error|Exception|Warning))"
    r"|(collections|datetime|decimal|fractions|uuid|enum|ipaddress|argparse)\.\w+"
    r"|itertools\.(chain|count|cycle|islice|repeat)"
    r"|pathlib(\._local)?\.\w*Path|zoneinfo\.ZoneInfo(\._unpickle)?|_?random\.Random|re\._compile"
    r"|copyreg\.(_reconstructor|__newobj(_ex)?__)|_codecs\.encode|array\.(array|_array_recon\w+)"
    r"|_?functools\.partial|types\.SimpleNamespace|_?io\.(Bytes|String)IO|time\.struct_time"
    r"|logging\.getLogger|_?operator\.(getitem|itemgetter)|inspect\.(Signature|Parameter|_\w+Kind)"
    r"|typing\.(TypeVar|Generic)|types\.GenericAlias|urllib\.parse\.\w+Result|string\.Template"
)
_REBUILDERS = re.compile(
    r"torch\.(device|dtype|serialization\._get_layout|storage\._load_from_bytes|jit\._pickle\.\w+"
    r"|return_types\.\w+|distributed\.[\w.]*\._?(remote_device|\w*shard\w*))"
    r"|numpy\.(dtype|ndarray|[\w.]*\.(scalar|_frombuffer|_mareconstruct))|pytz\._(p|UTC)"
    r"|dill\._dill\._(load_type|create_array|create_namedtuple)|dateutil\.tz\.[\w.]+"
    r"|.*\._*(rebuild|reconstruct|restore|(pyx_)?unpickle|new_[A-Z]|newobj)\w*|.*_(ctor|unpickle)"
)
_CLASS_NAME = re.compile(r"_*[A-Z]")


def unsafe_to_name(target: Global) -> bool:
    is_listed = _NEVER_NAMED.fullmatch(target.path) or _DETOUR.search(target.name)
    return bool(is_listed) and not _PLAIN_RECORDS.fullmatch(target.path)


def unsafe_to_call(target: Global) -> bool:
    if _STANDARD_DATA.fullmatch(target.path) or _PLAIN_RECORDS.fullmatch(target.path):
        return False
    if target.module.partition(".")[0] in sys.stdlib_module_names:
        return True
    is_class = _CLASS_NAME.match(target.name.rpartition(".")[2])
    return not is_class and not _REBUILDERS.fullmatch(target.path)
