//! `windlass plan` with input that is wrong, endless or odd.

use super::*;

#[test]
fn an_error_names_file_line_and_field() {
    let workdir = Workdir::new();
    let cases = [
        (
            WEB.replace("1e9", "1GB"),
            "bad.yaml:21: Deployment web: spec.template.spec.containers[0].resources.requests.memory: \"1GB\"",
        ),
        (
            format!("---\n---\n{}", WEB.replace("0.5", "-1m")),
            "bad.yaml:22: Deployment web: spec.template.spec.containers[0].resources.requests.cpu: -1m is negative",
        ),
        (
            WEB.replace("replicas: 6", "replicas: six"),
            "bad.yaml:6: Deployment web: spec.replicas: invalid type",
        ),
        (
            WEB.replace("replicas: 6", "replicas: 2000000000"),
            "bad.yaml:6: Deployment web: spec.replicas: 2000000000 is not from 0 to 500000",
        ),
        (
            WEB.replace("  name: web\nspec", "  name: [web\nspec"),
            "line 5",
        ),
        (
            POOL.replace("sh/v1", "sh/v1beta1"),
            "bad.yaml:1: NodePool general: apiVersion: NodePool karpenter.sh/v1beta1 is not served",
        ),
        (
            POOL.replace("[on-demand]", "[ondemand]"),
            "bad.yaml:11: NodePool general: spec.template.spec.requirements[1]: karpenter.sh/capacity-type can only be",
        ),
        (
            POOL.replace("spec: {}", "spec:\n  maxPod: 30"),
            "bad.yaml:17: AKSNodeClass default: spec.maxPod",
        ),
        (
            format!("{:#}", pod("p", "lots", json!({}))),
            "bad.yaml:17: Pod p: spec.containers[0].resources.requests.cpu",
        ),
        (
            WEB.replace("Deployment", "deployment"),
            "bad.yaml:2: deployment web: kind: \"deployment\" is not a kind",
        ),
        (
            WEB.replace("  name: web\nspec", "  name: My App\nspec"),
            "bad.yaml:4: Deployment My App: metadata.name",
        ),
        (
            "just words".to_owned(),
            "bad.yaml:1: expected a Kubernetes object",
        ),
    ];
    let missed = cases
        .iter()
        .map(|(input, expected)| (workdir.refusal(input), expected))
        .filter(|(error, expected)| !error.contains(**expected));
    assert_eq!(missed.collect_vec(), []);
}

#[test]
fn endless_or_huge_input_is_refused_under_a_memory_cap() {
    let workdir = Workdir::new();
    let huge = std::fs::File::create(workdir.0.path().join("huge.yaml")).unwrap();
    huge.set_len((1 << 30) + 1).unwrap();
    let layers = (1..12).map(|n| {
        format!(
            "a{n}: &a{n} [{}]\n",
            vec![format!("*a{}", n - 1); 9].join(", ")
        )
    });
    workdir.write("bomb.yaml", format!("a0: &a0 x\n{}", layers.format("")));
    for (mebibytes, file, expected) in [
        (
            400,
            "huge.yaml",
            "huge.yaml: the input is larger than 1 GiB",
        ),
        (400, "bomb.yaml", "bomb.yaml: "),
        (400, "-", "standard input: there is not enough memory"),
        (1800, "-", "standard input: the input is larger than 1 GiB"),
    ] {
        let script = format!(
            "ulimit -v {}; yes 'a: b' | \"$0\" plan --skus skus -f {file}",
            mebibytes << 10
        );
        let output = Command::new("sh")
            .args(["-c", &script, WINDLASS])
            .env_clear()
            // Each thread reserves address space, which is what the cap counts.
            .envs([("TOKIO_WORKER_THREADS", "1"), ("MALLOC_ARENA_MAX", "1")])
            .env("PATH", std::env::var_os("PATH").unwrap())
            .current_dir(workdir.0.path())
            .output()
            .unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && error.contains(expected),
            "{output:?}"
        );
    }
}

#[test]
fn odd_characters_in_a_manifest_neither_add_a_line_nor_steer_the_terminal() {
    let workdir = Workdir::new();
    let printed = |odd: &str, format: &str| {
        let volume = json!({"name": "v", "persistentVolumeClaim": {"claimName": odd}});
        let mut pod = pod("p", "1", json!({"volumes": [volume], odd: 1}));
        let output = workdir.run(&["-f", "pool.yaml", "-", "-o", format], pod.to_string());
        let mut printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        for field in ["namespace", "name"] {
            pod["metadata"][field] = odd.into();
            printed += &workdir.refusal(pod.to_string());
        }
        printed
    };
    for format in ["text", "json"] {
        let (odd, plain) = (
            printed("x\n\u{1b}[2J\u{9b}\u{202e}", format),
            printed("x_", format),
        );
        assert!(plain.matches("x_").count() >= 4, "{plain}");
        assert_eq!(odd.lines().count(), plain.lines().count(), "{odd}");
        assert!(!odd.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{odd:?}");
    }
}
