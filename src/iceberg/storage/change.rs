//! Writes, lists and deletes a table's files.

use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStoreExt, WriteMultipart};
use tokio::runtime::Handle;

use super::{Refusal, Storage, refusal};
use crate::error::{Error, Result, SqlState};
use crate::iceberg::stores::{self, Bucket, Store};

/// Small enough for a slow link to send before the request counts as stalled.
const PART_BYTES: usize = 5 << 20;
const PARTS_AT_ONCE: usize = 3;

pub struct Listed {
    pub location: String,
    pub size_bytes: u64,
    pub modified_ms: i64,
}

fn failed(store: &Store) -> impl Fn(object_store::Error) -> Refusal {
    |error| refusal(&error, store)
}

/// Other engines name a local directory after its partition's value, as in `email=…`.
fn remove_empty_partitions(location: &str) {
    let Ok((Bucket::Local, path)) = stores::locate(location) else { return };
    let file = std::path::PathBuf::from(format!("/{path}"));
    let is_partition = |directory: &&std::path::Path| {
        directory.file_name().is_some_and(|name| name.as_encoded_bytes().contains(&b'='))
    };
    // It stops at the first that is not empty.
    drop(file.ancestors().skip(1).take_while(is_partition).try_for_each(std::fs::remove_dir));
}

impl Storage {
    /// The file is durable when this returns.
    pub async fn put(self: &Arc<Self>, location: &str, bytes: Vec<u8>) -> Result<()> {
        let mut upload = self.upload(location);
        upload.write(bytes).await?;
        upload.finish().await
    }

    pub fn upload(self: &Arc<Self>, location: &str) -> Upload {
        Upload { storage: self.clone(), location: location.to_owned(), head: Vec::new(), parts: None }
    }

    /// A file that does not exist is no error.
    pub async fn delete(self: &Arc<Self>, location: &str) -> Result<()> {
        let delete = |store: Arc<Store>, path: Path| async move {
            store.objects.delete(&path).await.map_err(failed(&store))
        };
        match self.request(location, delete).await {
            Err(error) if error.state != SqlState::UNDEFINED_FILE => {
                Err(self.blame_for("delete", location, error))
            }
            _ => {
                remove_empty_partitions(location);
                Ok(())
            }
        }
    }

    /// All the files beneath a directory.
    pub async fn list(self: &Arc<Self>, directory: &str) -> Result<Vec<Listed>> {
        let directory = directory.trim_end_matches('/');
        let list = |store: Arc<Store>, path: Path| async move {
            let found: Vec<_> =
                store.objects.list(Some(&path)).try_collect().await.map_err(failed(&store))?;
            Ok((path, found))
        };
        let (prefix, found) =
            self.request(directory, list).await.map_err(|error| self.blame_for("list", directory, error))?;
        let listed = |file: object_store::ObjectMeta| {
            let rest = file.location.as_ref().strip_prefix(prefix.as_ref())?.trim_start_matches('/');
            Some(Listed {
                location: format!("{directory}/{rest}"),
                size_bytes: file.size,
                modified_ms: file.last_modified.timestamp_millis(),
            })
        };
        Ok(found.into_iter().filter_map(listed).collect())
    }

    /// Postgres may commit a pointer to a local file, so the file must outlast a power cut as well.
    async fn flush_to_disk(&self, location: &str) -> Result<()> {
        let (Bucket::Local, path) = stores::locate(location)? else { return Ok(()) };
        let absolute = |path: &Path| std::path::PathBuf::from(format!("/{path}"));
        let (file, root) = (absolute(&path), absolute(self.local_root.as_ref().unwrap_or(&path)));
        let flush = move || {
            let mut way = file.ancestors().take_while(|entry| entry.starts_with(&root));
            way.try_for_each(|entry| std::fs::File::open(entry)?.sync_all())
        };
        let flushed = tokio::task::spawn_blocking(flush).await.map_err(Error::internal)?;
        flushed.map_err(|cause| Error::new(SqlState::of_file(&cause), cause.kind().to_string()))
    }
}

/// A file that appears in the store, whole, when it is finished. Dropping it abandons the file.
pub struct Upload {
    storage: Arc<Storage>,
    pub location: String,
    /// The bytes so far, while one request can take them.
    head: Vec<u8>,
    parts: Option<(WriteMultipart, Arc<Store>, Handle)>,
}

impl Upload {
    pub async fn write(&mut self, bytes: Vec<u8>) -> Result<()> {
        self.send(bytes).await.map_err(|error| self.storage.blame_for("write", &self.location, error))
    }

    pub async fn finish(mut self) -> Result<()> {
        self.complete().await.map_err(|error| self.storage.blame_for("write", &self.location, error))
    }

    async fn send(&mut self, mut bytes: Vec<u8>) -> Result<()> {
        if self.parts.is_none() {
            if self.head.len() + bytes.len() <= PART_BYTES {
                self.head.append(&mut bytes);
                return Ok(());
            }
            let begin = |store: Arc<Store>, path: Path| async move {
                let upload = store.objects.put_multipart(&path).await.map_err(failed(&store))?;
                Ok((upload, store))
            };
            let (upload, store) = self.storage.request(&self.location, begin).await?;
            let mut parts = WriteMultipart::new_with_chunk_size(upload, PART_BYTES);
            parts.put(std::mem::take(&mut self.head).into());
            self.parts = Some((parts, store, Handle::current()));
        }
        let mut rest = Bytes::from(bytes);
        while let Some((parts, store, _)) = self.parts.as_mut().filter(|_| !rest.is_empty()) {
            parts
                .wait_for_capacity(PARTS_AT_ONCE)
                .await
                .map_err(|error| refusal(&error, store).into_error())?;
            parts.put(rest.split_to(rest.len().min(PART_BYTES)));
        }
        Ok(())
    }

    async fn complete(&mut self) -> Result<()> {
        if let Some((parts, store, _)) = self.parts.take() {
            parts.finish().await.map_err(|error| refusal(&error, &store).into_error())?;
        } else {
            let bytes = Bytes::from(std::mem::take(&mut self.head));
            let put = move |store: Arc<Store>, path: Path| {
                let bytes = bytes.clone();
                async move { store.objects.put(&path, bytes.into()).await.map_err(failed(&store)) }
            };
            self.storage.request(&self.location, put).await?;
        }
        self.storage.flush_to_disk(&self.location).await
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some((parts, _, runtime)) = self.parts.take() {
            runtime.spawn(parts.abort());
        }
    }
}
