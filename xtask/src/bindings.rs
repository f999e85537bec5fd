//! Generates the committed bindings of `fp8.h`.

use anyhow::{Context, Result, ensure};
use bindgen::callbacks::{IntKind, ParseCallbacks};
use syn::{Item, Type, parse_quote};
use xshell::Shell;

const HEADER: &str = "fp8-sys/include/fp8.h";
const BINDINGS: &str = "fp8-sys/src/bindings.rs";
const BANNER: &str = "// Generated from include/fp8.h by `cargo xtask bindgen`. Do not edit.\n\n";
/// What bindgen calls the type of an enum that has no name.
const ANONYMOUS: &str = "_bindgen_ty_";

pub fn regenerate(sh: &Shell, check: bool) -> Result<()> {
    let bindings = generate(sh)?;
    if check {
        ensure!(
            sh.read_file(BINDINGS)? == bindings,
            "{BINDINGS} is stale; run `cargo xtask bindgen`"
        );
    } else {
        sh.write_file(BINDINGS, bindings)?;
    }
    Ok(())
}

fn generate(sh: &Shell) -> Result<String> {
    let raw = bindgen::builder()
        .header(sh.current_dir().join(HEADER).to_string_lossy())
        .clang_args(["-std=c99", "-ffreestanding"])
        .allowlist_item("(fp8|FP8)_.*")
        .parse_callbacks(Box::new(Conventions))
        .formatter(bindgen::Formatter::None)
        .use_core()
        .derive_default(true)
        .derive_partialeq(true)
        // They would pin this machine's pointer width on the CPU path, which builds anywhere.
        .layout_tests(false)
        .merge_extern_blocks(true)
        .generate()
        .with_context(|| format!("cannot read {HEADER}"))?;
    let mut file = syn::parse_file(&raw.to_string())?;
    type_constants(&mut file.items);
    drop_inherited_docs(&mut file.items);
    for item in &mut file.items {
        if let Item::ForeignMod(functions) = item {
            functions.attrs.push(parse_quote!(#[cfg(feature = "cuda")]));
        }
    }
    Ok(format!("{BANNER}{}", prettyplease::unparse(&file)))
}

/// C99 cannot give an enum a width, so the header has a typedef and then a nameless enum. This
/// gives such constants the typedef's type. An enum with no typedef before it holds `u32` flags.
fn type_constants(items: &mut Vec<Item>) {
    let flags: Type = parse_quote!(u32);
    let mut owner = flags.clone();
    items.retain_mut(|item| {
        match item {
            Item::Const(constant) if is_anonymous(&constant.ty) => *constant.ty = owner.clone(),
            Item::Type(alias) if alias.ident.to_string().starts_with(ANONYMOUS) => {
                owner = flags.clone();
                return false;
            }
            Item::Type(syn::ItemType { ident, .. }) => owner = parse_quote!(#ident),
            _ => owner = flags.clone(),
        }
        true
    });
}

/// Older versions of libclang give an enumerator with no comment that of the one before it.
fn drop_inherited_docs(items: &mut [Item]) {
    let mut previous = Vec::new();
    for item in items {
        match item {
            Item::Const(constant) if constant.attrs == previous => constant.attrs.clear(),
            Item::Const(constant) => previous = constant.attrs.clone(),
            _ => previous.clear(),
        }
    }
}

fn is_anonymous(ty: &Type) -> bool {
    let Type::Path(ty) = ty else { return false };
    ty.path
        .get_ident()
        .is_some_and(|name| name.to_string().starts_with(ANONYMOUS))
}

#[derive(Debug)]
struct Conventions;

impl ParseCallbacks for Conventions {
    fn int_macro(&self, name: &str, _value: i64) -> Option<IntKind> {
        // A block extent is 64-bit, like every size.
        Some(if name == "FP8_WHOLE_AXIS" {
            IntKind::I64
        } else {
            IntKind::I32
        })
    }

    fn process_comment(&self, comment: &str) -> Option<String> {
        Some(
            comment
                .trim_end()
                .split("\n\n")
                .map(markdown)
                .collect::<Vec<_>>()
                .join("\n\n"),
        )
    }
}

/// Makes rustdoc show a paragraph as written: `a[M,K]` is no link, and a table is no doctest.
fn markdown(paragraph: &str) -> String {
    if paragraph.starts_with("   ") {
        return format!(" ```text\n{paragraph}\n ```");
    }
    let mut text = String::new();
    let mut in_code = false;
    for character in paragraph.chars() {
        in_code ^= character == '`';
        if !in_code && "[]<*".contains(character) {
            text.push('\\');
        }
        text.push(character);
    }
    text
}
