//! Which image a machine gets.

use jiff::Timestamp;

use super::*;
use crate::catalog::images::{self, CommunityImage, Definition, Gallery, SharedImage};

#[test]
fn the_image_family_follows_version_fips_and_trusted_launch() {
    for (family, fips, trusted, version, os_sku, names) in [
        (
            "Ubuntu",
            false,
            false,
            "1.33.9",
            "Ubuntu2204",
            "2204gen2containerd 2204containerd 2204gen2arm64containerd",
        ),
        (
            "Ubuntu",
            false,
            false,
            "1.34.0",
            "Ubuntu2404",
            "2404gen2containerd 2404containerd 2404gen2arm64containerd",
        ),
        (
            "Ubuntu2204",
            false,
            false,
            "1.34",
            "Ubuntu2204",
            "2204gen2containerd 2204containerd 2204gen2arm64containerd",
        ),
        (
            "Ubuntu2404",
            false,
            true,
            "1.33",
            "Ubuntu2404",
            "2404gen2TLcontainerd",
        ),
        (
            "Ubuntu",
            false,
            true,
            "1.34",
            "Ubuntu2404",
            "2204gen2TLcontainerd",
        ),
        (
            "Ubuntu",
            true,
            false,
            "1.34",
            "Ubuntu",
            "2004gen2fipscontainerd 2004fipscontainerd",
        ),
        (
            "Ubuntu",
            true,
            true,
            "1.34",
            "Ubuntu",
            "2204gen2fipsTLcontainerd",
        ),
        (
            "Ubuntu2204",
            true,
            true,
            "1.34",
            "Ubuntu2204",
            "2204gen2fipsTLcontainerd",
        ),
        (
            "AzureLinux",
            false,
            false,
            "1.31.2",
            "AzureLinux",
            "V2gen2 V2 V2gen2arm64",
        ),
        (
            "AzureLinux",
            true,
            false,
            "1.31",
            "AzureLinux",
            "V2gen2fips V2fips",
        ),
        (
            "AzureLinux",
            true,
            false,
            "1.32",
            "AzureLinux",
            "V3gen2fips V3fips V3gen2arm64fips",
        ),
        ("AzureLinux", false, true, "1.100", "AzureLinux", "V3gen2TL"),
    ] {
        let fips = if fips { "FIPS" } else { "Disabled" };
        let spec = json!({"imageFamily": family, "fipsMode": fips, "security": {"trustedLaunch": {"secureBoot": trusted}}});
        let found =
            images::family(&class(spec.clone()).spec, Version::parse(version).as_ref()).unwrap();
        let found_names: Vec<_> = found
            .definitions
            .iter()
            .map(|definition| definition.name)
            .collect();
        assert_eq!(
            (found.os_sku, &*found_names.join(" ")),
            (os_sku, names),
            "{spec} on {version}"
        );
    }
}

#[test]
fn the_newest_version_is_by_number_in_one_gallery_and_by_date_in_the_other() {
    let shared = [
        ("AKSAzureLinux", "202512.9.0"),
        ("AKSAzureLinux", "202512.18.0"),
        ("AKSAzureLinux", "2022.10.03"),
        ("AKSAzureLinux", "latest"),
        ("AKSCBLMariner", "202601.01.0"),
    ]
    .map(|(os, version)| SharedImage {
        os: os.into(),
        sku: "V2".into(),
        version: version.into(),
    });
    let definition = Definition {
        gallery: Gallery::AzureLinux,
        name: "V2",
    };
    assert_eq!(
        images::newest_shared(&shared, definition),
        Version::parse("202512.18.0")
    );

    let community = [("3.0.0", 1, false), ("2.0.0", 2, false), ("4.0.0", 3, true)].map(
        |(version, second, exclude_from_latest)| CommunityImage {
            version: version.into(),
            published: Timestamp::from_second(second).ok(),
            exclude_from_latest,
        },
    );
    assert_eq!(
        images::newest_community(&community),
        Version::parse("2.0.0")
    );
}
