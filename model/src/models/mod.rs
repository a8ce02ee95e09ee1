//! The models, one module for each subject.

use crate::harness::Model;

macro_rules! subjects {
    ($($subject:ident)*) => {
        /// Every model, under the name `subject::function`.
        pub fn all() -> impl Iterator<Item = (String, &'static Model)> {
            let subjects = [$((stringify!($subject), $subject::MODELS)),*];
            subjects.into_iter().flat_map(|(subject, models)| {
                models.iter().map(move |model| (format!("{subject}::{}", model.name), model))
            })
        }
    };
}

mod checker;
mod free_list;
mod notification;

subjects! {
    checker
    free_list
    notification
}
