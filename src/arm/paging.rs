//! Reads lists that come in pages.

use std::collections::HashSet;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::{Arm, Error, Request, Urgency};

/// 5,000 machines, the most that a cluster can have, take 101 pages.
const MAX_PAGES: usize = 1000;
const MAX_LIST_BYTES: usize = 256 << 20;

#[derive(Deserialize)]
struct Page<T> {
    /// Required: a reply without it must not pass for an empty list.
    #[serde(
        alias = "Items",
        deserialize_with = "Option::deserialize",
        bound = "T: Deserialize<'de>"
    )]
    value: Option<Vec<T>>,
    #[serde(default, rename = "nextLink", alias = "NextPageLink")]
    next: Option<String>,
}

/// The items of a list that may have been stopped early.
#[derive(Debug, PartialEq)]
pub enum Listed<T> {
    Whole(Vec<T>),
    /// It proves nothing about what it lacks.
    Part(Vec<T>),
}

impl<T> Listed<T> {
    pub fn items(&self) -> &[T] {
        let (Self::Whole(items) | Self::Part(items)) = self;
        items
    }

    pub fn map<U>(self, change: impl FnOnce(Vec<T>) -> Vec<U>) -> Listed<U> {
        match self {
            Self::Whole(items) => Listed::Whole(change(items)),
            Self::Part(items) => Listed::Part(change(items)),
        }
    }

    pub fn whole(self) -> Option<Vec<T>> {
        match self {
            Self::Whole(items) => Some(items),
            Self::Part(_) => None,
        }
    }
}

/// A list that is partly read.
pub struct Paging<T> {
    /// The request for the first page that has not been read.
    next: Request,
    on_every_page: Option<(&'static str, &'static str)>,
    items: Vec<T>,
    bytes: usize,
    visited: HashSet<Url>,
}

impl<T> Paging<T> {
    pub fn new(request: Request) -> Self {
        Self {
            on_every_page: request.on_every_page,
            next: request,
            items: Vec::new(),
            bytes: 0,
            visited: HashSet::new(),
        }
    }
}

impl Arm {
    /// Every item of a list, or an error: never a part. Each page waits for a permit of its own, so
    /// urgent calls pass between them.
    ///
    /// Only the first page's 404 is reported as one. A later page that is not found says nothing
    /// about whether the list's parent exists.
    pub async fn list<T: DeserializeOwned>(
        &self,
        request: Request,
        urgency: Urgency,
    ) -> Result<Vec<T>, Error> {
        self.resume_list(&mut Paging::new(request), urgency).await
    }

    /// As [`Self::list`]. After an error, a further call goes on from the page that failed.
    pub async fn resume_list<T: DeserializeOwned>(
        &self,
        list: &mut Paging<T>,
        urgency: Urgency,
    ) -> Result<Vec<T>, Error> {
        self.read_pages(list, urgency, |_| false).await?;
        Ok(std::mem::take(&mut list.items))
    }

    /// As [`Self::list`], but no page is read after one of which `is_enough` says so.
    pub async fn list_until<T: DeserializeOwned>(
        &self,
        request: Request,
        urgency: Urgency,
        is_enough: impl FnMut(&[T]) -> bool,
    ) -> Result<Listed<T>, Error> {
        let mut list = Paging::new(request);
        Ok(
            match self.read_pages(&mut list, urgency, is_enough).await? {
                true => Listed::Whole(list.items),
                false => Listed::Part(list.items),
            },
        )
    }

    /// Returns whether the last page was reached.
    async fn read_pages<T: DeserializeOwned>(
        &self,
        list: &mut Paging<T>,
        urgency: Urgency,
        mut is_enough: impl FnMut(&[T]) -> bool,
    ) -> Result<bool, Error> {
        let call = self.begin(&list.next);
        while list.visited.len() < MAX_PAGES && list.bytes < MAX_LIST_BYTES {
            let mut request = list.next.clone();
            if let Some((name, value)) = list.on_every_page {
                request = request.query_on_every_page(name, value);
            }
            if list.visited.contains(&request.url) {
                return Err(Error::Unreadable(
                    "the list's pages go round in a circle".into(),
                ));
            }
            let reply =
                self.attempts(&call, &request, urgency)
                    .await
                    .map_err(|error| match error.status() {
                        Some(404) if !list.visited.is_empty() => {
                            Error::Unreadable(format!("a later page is missing: {error}"))
                        }
                        _ => error,
                    })?;
            let page: Page<T> = reply.json()?;
            let next = (page.next.filter(|link| !link.is_empty()))
                .map(|link| request.follow(&link, request.operation, request.aks_bucket.clone()))
                .transpose()?;
            list.visited.insert(request.url);
            list.bytes += reply.body.len();
            let items = page.value.unwrap_or_default();
            let stops = is_enough(&items);
            list.items.extend(items);
            match next {
                Some(_) if stops => return Ok(false),
                Some(next) => list.next = next,
                None => return Ok(true),
            }
        }
        Err(Error::Unreadable(format!(
            "the list is over {MAX_PAGES} pages or {} MiB",
            MAX_LIST_BYTES >> 20
        )))
    }
}
