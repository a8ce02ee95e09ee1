//! From a stack of frames to the one that names the user's own code.

use hashbrown::HashMap;

use super::objects::{Objects, Value};
use crate::trace::sites::{Frame, Site, Sites};

#[derive(Default)]
pub(super) struct Frames {
    pub sites: Sites,
    /// A file may share one long stack among all its entries.
    stacks: HashMap<Value, Site>,
    /// By file, line and function.
    known: HashMap<(Value, i64, Value), Site>,
}

impl Frames {
    /// The innermost frame that is Python and not PyTorch's own.
    pub fn site(&mut self, objects: &Objects, stack: Value) -> Site {
        *self.stacks.entry(stack).or_insert_with(|| {
            let own = objects.items(stack).find_map(|frame| {
                let file = objects.get(frame, "filename");
                let path = objects.text(file)?;
                let name = objects.get(frame, "name");
                let function = objects.text(name)?;
                let line = objects.integer(objects.get(frame, "line")).unwrap_or(0);
                (is_python(path, line, function) && !is_pytorch(path)).then(|| {
                    *self.known.entry((file, line, name)).or_insert_with(|| {
                        self.sites.add(Frame { file: path.clone(), line, name: function.clone() })
                    })
                })
            });
            own.unwrap_or(Site::NONE)
        })
    }
}

/// The file marks no frame as Python. Beside `.py` files there are scripts with no ending, and
/// code with no file, such as `<stdin>`; the unwinder's own frames of that look have no line, or a
/// C++ name.
fn is_python(path: &str, line: i64, function: &str) -> bool {
    let file = path.rsplit(['/', '\\']).next().unwrap_or(path);
    if [".py", ".pyw", ".pyc", ".ipynb"].iter().any(|ending| file.ends_with(ending)) {
        return true;
    }
    let no_ending = !file.contains('.') && !matches!(file, "" | "??");
    line > 0 && (path.starts_with('<') || no_ending) && !function.contains([':', '(', '?'])
}

fn is_pytorch(path: &str) -> bool {
    path.rsplit(['/', '\\']).skip(1).any(|folder| folder == "torch")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn python_is_told_from_c_with_or_without_a_file() {
        for path in ["a/b.py", r"D:\a\b.py", "<stdin>", "<eval_with_key>.5", "/usr/bin/serve"] {
            assert!(is_python(path, 3, "<module>"), "{path}");
        }
        for (path, line, function) in [
            ("??", 0, "_PyEval_EvalFrameDefault"),
            ("", 0, "cfunction_call"),
            ("<artificial>", 0, "method_vectorcall"),
            ("python-3.12/Objects/call.c", 240, "_PyObject_MakeTpCall"),
            ("/usr/include/c++/12/functional", 590, "std::function<void ()>::operator()() const"),
        ] {
            assert!(!is_python(path, line, function), "{path}");
        }
    }

    #[test]
    fn only_a_folder_called_torch_is_pytorch() {
        assert!(is_pytorch("torch/nn/a.py") && is_pytorch(r"C:\Lib\torch\a.py"));
        assert!(!is_pytorch("job/torch_extras/a.py") && !is_pytorch("job/torch"));
    }
}
