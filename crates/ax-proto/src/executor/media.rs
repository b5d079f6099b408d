//! Converts between the wire's four media messages, whose types are enums, and the log's one, whose types are text.

use ax_core::message::{Blob, Media, MediaKind};

use super::content::Type;
use super::{
    AudioContent, DocumentContent, ImageContent, InvalidMessage, VideoContent, audio_content, document_content,
    image_content, video_content,
};

/// The text of each value of an enum, in the order of their numbers. Unspecified and reserved values are empty.
struct Names {
    field: &'static str,
    names: &'static [&'static str],
}

#[rustfmt::skip]
const IMAGE: Names = Names { field: "ImageContent.mime_type", names: &[
    "", "image/png", "image/jpeg", "image/webp", "image/heic", "image/heif", "", "image/gif", "image/bmp", "image/tiff",
] };
#[rustfmt::skip]
const AUDIO: Names = Names { field: "AudioContent.mime_type", names: &[
    "", "audio/wav", "audio/mp3", "audio/aiff", "audio/aac", "audio/ogg", "audio/flac", "audio/mpeg", "audio/m4a",
    "audio/l16", "audio/s16le", "audio/opus", "audio/alaw", "audio/mulaw",
] };
#[rustfmt::skip]
const VIDEO: Names = Names { field: "VideoContent.mime_type", names: &[
    "", "video/mp4", "video/mpeg", "video/mpg", "video/mov", "video/avi", "video/x-flv", "video/webm", "video/wmv",
    "video/3gpp",
] };
const DOCUMENT: Names =
    Names { field: "DocumentContent.mime_type", names: &["", "application/pdf", "application/json", "text/x-python"] };
const RESOLUTION: Names = Names { field: "resolution", names: &["", "low", "medium", "high", "ultra_high"] };

impl Names {
    fn name(&self, number: i32) -> Result<Option<String>, InvalidMessage> {
        match usize::try_from(number).ok().and_then(|index| self.names.get(index)) {
            _ if number == 0 => Ok(None),
            Some(name) if !name.is_empty() => Ok(Some((*name).into())),
            _ => Err(InvalidMessage::UnknownValue { field: self.field, number }),
        }
    }

    /// Returns the enum's number for `name`, or zero (unspecified) if the enum lacks it.
    fn number(&self, name: &str) -> i32 {
        (0..).zip(self.names).find(|(_, known)| known.eq_ignore_ascii_case(name)).map_or(0, |(number, _)| number)
    }
}

/// Each message has its own `DataOrUri` type, so this cannot be a function.
macro_rules! media {
    ($wire:ident, $module:ident, $kind:ident, $names:ident) => {{
        let (data, uri) = match $wire.data_or_uri {
            Some($module::DataOrUri::Data(data)) => (Some(Blob(data)), None),
            Some($module::DataOrUri::Uri(uri)) => (None, Some(uri)),
            None => (None, None),
        };
        let mime_type = $names.name($wire.mime_type)?.unwrap_or_default();
        Media { kind: MediaKind::$kind, mime_type, data, uri, resolution: None, channels: 0, sample_rate: 0 }
    }};
}

pub(super) fn from_image(image: ImageContent) -> Result<Media, InvalidMessage> {
    Ok(Media { resolution: RESOLUTION.name(image.resolution)?, ..media!(image, image_content, Image, IMAGE) })
}

pub(super) fn from_audio(audio: AudioContent) -> Result<Media, InvalidMessage> {
    Ok(Media { channels: audio.channels, sample_rate: audio.sample_rate, ..media!(audio, audio_content, Audio, AUDIO) })
}

pub(super) fn from_document(document: DocumentContent) -> Result<Media, InvalidMessage> {
    Ok(media!(document, document_content, Document, DOCUMENT))
}

pub(super) fn from_video(video: VideoContent) -> Result<Media, InvalidMessage> {
    Ok(Media { resolution: RESOLUTION.name(video.resolution)?, ..media!(video, video_content, Video, VIDEO) })
}

pub(super) fn to_wire(media: &Media) -> Type {
    let resolution = RESOLUTION.number(media.resolution.as_deref().unwrap_or_default());
    match media.kind {
        MediaKind::Image => Type::Image(ImageContent {
            mime_type: IMAGE.number(&media.mime_type),
            data_or_uri: source(media, image_content::DataOrUri::Data, image_content::DataOrUri::Uri),
            resolution,
        }),
        MediaKind::Audio => Type::Audio(AudioContent {
            mime_type: AUDIO.number(&media.mime_type),
            data_or_uri: source(media, audio_content::DataOrUri::Data, audio_content::DataOrUri::Uri),
            channels: media.channels,
            sample_rate: media.sample_rate,
        }),
        MediaKind::Document => Type::Document(DocumentContent {
            mime_type: DOCUMENT.number(&media.mime_type),
            data_or_uri: source(media, document_content::DataOrUri::Data, document_content::DataOrUri::Uri),
        }),
        MediaKind::Video => Type::Video(VideoContent {
            mime_type: VIDEO.number(&media.mime_type),
            data_or_uri: source(media, video_content::DataOrUri::Data, video_content::DataOrUri::Uri),
            resolution,
        }),
    }
}

fn source<T>(media: &Media, data: fn(Vec<u8>) -> T, uri: fn(String) -> T) -> Option<T> {
    media.data.as_ref().map(|blob| data(blob.0.clone())).or_else(|| media.uri.clone().map(uri))
}
