//! Compiles a pattern as haproxy does, with the same library.

use std::ptr::null_mut;

use pcre2_sys::{
    PCRE2_CASELESS, PCRE2_ERROR_JIT_BADOPTION, PCRE2_JIT_COMPLETE, PCRE2_NO_AUTO_CAPTURE, pcre2_code_free_8,
    pcre2_compile_8, pcre2_get_error_message_8, pcre2_jit_compile_8,
};

/// The error is one of PCRE2's fixed messages, which quote nothing of the pattern.
pub fn check(pattern: &str, ignores_case: bool) -> Result<(), String> {
    // The safe `pcre2` crate cannot set the first of these, which decides whether a back reference is valid.
    let options = PCRE2_NO_AUTO_CAPTURE | if ignores_case { PCRE2_CASELESS } else { 0 };
    let (mut error, mut offset, mut message) = (0, 0, [0; 256]);
    // SAFETY: each pointer goes with its buffer's length. The compiled code is used only if there is any, and freed once.
    unsafe {
        let code = pcre2_compile_8(pattern.as_ptr(), pattern.len(), options, &mut error, &mut offset, null_mut());
        if code.is_null() {
            let length = pcre2_get_error_message_8(error, message.as_mut_ptr(), message.len());
            return Err(String::from_utf8_lossy(&message[..length.max(0) as usize]).into_owned());
        }
        let jit = pcre2_jit_compile_8(code, PCRE2_JIT_COMPLETE);
        pcre2_code_free_8(code);
        // The second is the answer of a library that was built without the compiler.
        match jit {
            0 | PCRE2_ERROR_JIT_BADOPTION => Ok(()),
            _ => Err("PCRE2's just-in-time compiler cannot take it".to_owned()),
        }
    }
}
