//! Who holds each page, and which prefix it can be found by.

use crate::NO_PAGE;

/// Each page is in exactly one of these states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Census {
    /// Holding nothing of use, or never touched.
    pub free: u32,
    /// In the table of a running sequence.
    pub held: u32,
    /// Kept by the prefix cache alone.
    pub cached: u32,
}

/// The lists and the hash table are threaded through the pages' own records, so that the pool's size is exactly
/// linear in its pages and nothing is allocated after the start.
pub(crate) struct Pool {
    /// Those that have ever been handed out.
    pages: Vec<Page>,
    /// One for each page of the pool: the first published page whose key falls here.
    buckets: Vec<u32>,
    last_freed: u32,
    oldest_cached: u32,
    newest_cached: u32,
    census: Census,
}

#[derive(Clone, Copy)]
struct Page {
    key: Option<Key>,
    holders: u32,
    /// Neighbours among the cached pages. `older` links the freed ones too.
    older: u32,
    newer: u32,
    next_in_bucket: u32,
}

/// Names a prefix by 128 bits of a keyed hash. Its key is random and never leaves the process, so that nobody can
/// compose a prompt that lands on another's pages.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Key(pub [u64; 2]);

impl Key {
    fn bucket(self, buckets: usize) -> usize {
        (self.0[0] % buckets as u64) as usize
    }

    pub fn in_group(self, group: usize) -> Self {
        Self([self.0[0].wrapping_add(group as u64), self.0[1]])
    }
}

impl Pool {
    pub const PAGE_BYTES: u64 = (size_of::<Page>() + size_of::<u32>()) as u64;

    pub fn new(pages: u32) -> Self {
        Self {
            pages: Vec::with_capacity(pages as usize),
            buckets: vec![NO_PAGE; pages as usize],
            last_freed: NO_PAGE,
            oldest_cached: NO_PAGE,
            newest_cached: NO_PAGE,
            census: Census { free: pages, held: 0, cached: 0 },
        }
    }

    pub fn census(&self) -> Census {
        self.census
    }

    pub fn available(&self) -> u32 {
        self.census.free + self.census.cached
    }

    /// A freed page, else the first fresh one, else the cached one that has gone unused the longest.
    pub fn allocate(&mut self) -> u32 {
        if self.census.free == 0 {
            let page = self.oldest_cached;
            self.hold(page);
            self.unpublish(page);
            return page;
        }
        let page = match self.last_freed {
            NO_PAGE => {
                self.pages.push(Page {
                    key: None,
                    holders: 0,
                    older: NO_PAGE,
                    newer: NO_PAGE,
                    next_in_bucket: NO_PAGE,
                });
                self.pages.len() as u32 - 1
            }
            freed => freed,
        };
        self.last_freed = self.page(page).older;
        self.page(page).holders = 1;
        self.census.free -= 1;
        self.census.held += 1;
        page
    }

    /// Adds a holder to a page that is held or cached.
    pub fn hold(&mut self, page: u32) {
        let Page { holders, older, newer, .. } = *self.page(page);
        self.page(page).holders += 1;
        if holders == 0 {
            self.link_cached(older, newer);
            self.census.cached -= 1;
            self.census.held += 1;
        }
    }

    pub fn release(&mut self, page: u32) {
        self.page(page).holders -= 1;
        if self.page(page).holders > 0 {
            return;
        }
        self.census.held -= 1;
        if self.is_published(page) {
            self.link_cached(self.newest_cached, page);
            self.link_cached(page, NO_PAGE);
            self.census.cached += 1;
        } else {
            self.page(page).older = std::mem::replace(&mut self.last_freed, page);
            self.census.free += 1;
        }
    }

    /// How many pages would become available if each of `pages` were released, as often as it is listed.
    pub fn freed_by(&mut self, pages: impl Iterator<Item = u32> + Clone) -> u32 {
        let mut freed = 0;
        for page in pages.clone() {
            self.page(page).holders -= 1;
            freed += u32::from(self.page(page).holders == 0);
        }
        for page in pages {
            self.page(page).holders += 1;
        }
        freed
    }

    pub fn is_shared(&self, page: u32) -> bool {
        self.pages[page as usize].holders > 1
    }

    pub fn is_published(&self, page: u32) -> bool {
        self.pages[page as usize].key.is_some()
    }

    /// Lets others find a held page, unless the same content can be found already.
    pub fn publish(&mut self, page: u32, key: Key) {
        if self.find(key).is_none() {
            let bucket = key.bucket(self.buckets.len());
            self.page(page).next_in_bucket = std::mem::replace(&mut self.buckets[bucket], page);
            let before = self.page(page).key.replace(key);
            debug_assert!(before.is_none(), "a published page is never written again");
        }
    }

    pub fn find(&self, key: Key) -> Option<u32> {
        self.bucket_of(key).find(|&page| self.pages[page as usize].key == Some(key))
    }

    fn unpublish(&mut self, page: u32) {
        let key = self.page(page).key.take().expect("a cached page has a key");
        let next = self.page(page).next_in_bucket;
        let bucket = key.bucket(self.buckets.len());
        let before = self.bucket_of(key).take_while(|&other| other != page).last();
        match before {
            Some(before) => self.page(before).next_in_bucket = next,
            None => self.buckets[bucket] = next,
        }
    }

    fn bucket_of(&self, key: Key) -> impl Iterator<Item = u32> {
        let real = |page| (page != NO_PAGE).then_some(page);
        let first = real(self.buckets[key.bucket(self.buckets.len())]);
        std::iter::successors(first, move |&page| real(self.pages[page as usize].next_in_bucket))
    }

    fn link_cached(&mut self, older: u32, newer: u32) {
        match older {
            NO_PAGE => self.oldest_cached = newer,
            _ => self.page(older).newer = newer,
        }
        match newer {
            NO_PAGE => self.newest_cached = older,
            _ => self.page(newer).older = older,
        }
    }

    fn page(&mut self, page: u32) -> &mut Page {
        &mut self.pages[page as usize]
    }
}
